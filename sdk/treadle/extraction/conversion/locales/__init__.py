"""How each locale writes dates, numbers and currencies."""
