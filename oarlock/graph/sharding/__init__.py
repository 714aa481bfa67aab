"""From a serial program with a few annotations to each rank's program. No pass knows any op."""
