"""Converting chat and preference data of any supported schema to trainer-ready rows."""
