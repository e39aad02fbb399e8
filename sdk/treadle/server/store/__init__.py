"""What the server keeps: files, batches and responses, in one SQLite database that several processes may share.

Every row has an `owner`, which stands for an API key. Another owner's rows do not exist as far as a client can tell.
"""
