# The server. PyTorch's Linux wheel brings its own CUDA libraries, so the host needs only NVIDIA's driver
# and container toolkit. Build from the root of the checkout: docker build -f deploy/Dockerfile .
FROM python:3.12-slim

COPY . /src
RUN pip install --no-cache-dir "/src[server]" \
    && rm -r /src \
    && useradd --system --create-home flcs \
    && install -d -o flcs -g flcs -m 700 /data

USER flcs
WORKDIR /data
VOLUME /data
EXPOSE 8883 8760
ENTRYPOINT ["flcs-server"]
CMD ["listen", "--data", "/data", "--bind", "0.0.0.0", "--web-port", "8760"]
