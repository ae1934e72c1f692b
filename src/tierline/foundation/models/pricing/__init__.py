"""Model prices and context windows, from genai-prices and Tierline's corrections to it."""
