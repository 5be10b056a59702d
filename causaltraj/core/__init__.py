"""What every layer uses: errors, argument checks, progress, files and the base of results."""
