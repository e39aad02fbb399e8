"""The review page. The browser loads these files as they are, starting with `page.html` and `main.js`."""
