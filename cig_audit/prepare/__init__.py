"""From settings to checked inputs and a loaded, checked retriever."""
