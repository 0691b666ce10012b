version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    # The one file is handed to clients as it is, with no tree of folders.
    - PACKAGE_DIRECTORY_MATCH
    # StreamLookup carries Lookup's own messages, so that a client can use either with the same code.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
