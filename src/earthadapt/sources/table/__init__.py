"""The source `table`: modalities from the columns of the file that holds the labels."""
