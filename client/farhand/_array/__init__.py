"""The array functions, in files that follow the Array API standard's."""
