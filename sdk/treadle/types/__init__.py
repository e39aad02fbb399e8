"""What passes between the SDK's layers: a request, the updates of its job, and the reply that they make."""
