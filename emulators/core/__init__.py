"""What every part needs: array types, devices, distributed work, files and progress bars."""
