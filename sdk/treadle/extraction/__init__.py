"""From documents to records: the model chooses printed values, and code copies, converts and checks them."""
