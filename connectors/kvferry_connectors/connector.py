"""The module to name in `kv_connector_module_path`."""

from kvferry_connectors.engine.connector import KvferryConnector

__all__ = ["KvferryConnector"]
