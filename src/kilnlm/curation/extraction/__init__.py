"""From files and archives to the text of their documents."""
