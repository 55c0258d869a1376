"""What individual and batched fitting of members have in common."""
