"""The formats that earlier releases wrote. Nothing else reads them."""
