"""Small built-in tools: a todo list, questions to the user, handoffs, a calculator and a clock."""
