"""Reports as single HTML files that open offline. All text in them is escaped."""

from kvferry.report.charts import HeatMap, Lines, Point
from kvferry.report.page import Block, Table, Text, write

__all__ = ["Block", "HeatMap", "Lines", "Point", "Table", "Text", "write"]
