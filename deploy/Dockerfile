# From the top of the checkout: docker build -f deploy/Dockerfile -t segmentd .
FROM rust:1.100-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo install --locked --path . --root /out \
    && install -d /out/data

FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/segmentd /usr/local/bin/
COPY --from=build --chown=65532:65532 /out/data /var/lib/segmentd
USER 65532:65532
EXPOSE 50051 8080
ENTRYPOINT ["segmentd"]
CMD ["--help"]
