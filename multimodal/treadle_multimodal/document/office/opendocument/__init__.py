"""OpenDocument: the odt, ods, odp and odg files of LibreOffice and others."""
