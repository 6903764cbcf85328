"""A store's figures as rows: by pass, device, node, kind of call and ceiling."""
