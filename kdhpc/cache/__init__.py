"""What the teacher leaves behind: format, writer, reader."""
