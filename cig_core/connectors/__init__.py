"""What belongs to the user: plug-ins and HTTP services."""
