"""Blocks and figures, shown as HTML, Markdown or terminal text. It knows no verb."""
