version: v2
inputs:
  - directory: ../../proto
plugins:
  - local: [go, tool, protoc-gen-go]
    out: segmentdv1
    opt: [paths=source_relative, Msegmentd.proto=segmentd.example/lookup/segmentdv1]
  - local: [go, tool, protoc-gen-go-grpc]
    out: segmentdv1
    opt: [paths=source_relative, Msegmentd.proto=segmentd.example/lookup/segmentdv1]
