"""`treadle review`: a local page on which a person checks and corrects extracted records.

`job.py` has the records and saves corrections, `documents.py` opens their files, and `app.py` serves both to `page/`.
"""
