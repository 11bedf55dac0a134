"""The op table: one record for each op, beside the function through which users reach it."""
