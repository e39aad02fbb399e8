"""What passes between the SDK's layers: a request, its job's updates, and the reply built from them."""
