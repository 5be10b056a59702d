"""What a report says, a module for each question. The pages and the terminal only lay it out."""
