"""Changing some units on some samples, beside controls. The stages and the live panel both do it here."""
