"""From options to each rank's variables, and reading them back in a rank."""
