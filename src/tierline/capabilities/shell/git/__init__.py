"""What git needs in the sandbox, and the guards that keep it from reaching beyond it."""
