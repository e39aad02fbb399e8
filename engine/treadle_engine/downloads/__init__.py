"""Models on this machine: what is checked before a download, fetching ahead of use, listing and removal."""
