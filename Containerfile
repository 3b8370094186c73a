FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p partita

FROM docker.io/library/debian:bookworm-slim
# Mesa drives AMD's and Intel's GPUs. NVIDIA's container toolkit brings its own driver, which needs libEGL.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libegl1 libvulkan1 libxext6 mesa-vulkan-drivers tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home --home-dir /var/lib/partita partita
ENV NVIDIA_DRIVER_CAPABILITIES=graphics,utility HOME=/var/lib/partita
COPY --from=build /source/target/release/partita /usr/local/bin/
USER 1000
VOLUME /var/lib/partita
EXPOSE 8080/tcp 7400/udp 7401/udp
# A container's first process ignores the signals that it has no handler for yet.
ENTRYPOINT ["tini", "--", "partita"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
