"""Office Open XML: the docx, pptx and xlsx files of Word, PowerPoint and Excel."""
