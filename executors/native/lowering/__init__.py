"""From primitives to statements on buffers: fusion, layout and the memory plan are decided here."""
