"""What every route needs of HTTP: access checks, request bodies, errors, event streams and logs."""
