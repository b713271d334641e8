"""Makes the offline bundle. scripts/bundle.sh is the command, and docs/offline.md its manual."""
