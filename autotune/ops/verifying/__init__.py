"""The checks that set a served model against its export."""
