"""What is known of a failure, which rank caused it, and what the job does next."""
