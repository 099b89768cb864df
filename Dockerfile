FROM python:3.12-slim AS build
# Optional features. For a smaller image: --build-arg EXTRAS=metrics
ARG EXTRAS=demo,etcd,io,metrics,yaml
WORKDIR /source
COPY pyproject.toml README.md ./
COPY protos protos
COPY core core
COPY coordination coordination
COPY server server
COPY client client
RUN python -m venv /opt/farhand && /opt/farhand/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.12-slim
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home farhand \
    && install -d -o farhand -g farhand /var/lib/farhand /var/spool/farhand /data
COPY --from=build /opt/farhand /opt/farhand
COPY examples /home/farhand/examples
ENV PATH=/opt/farhand/bin:$PATH PYTHONUNBUFFERED=1
# By number, so that Kubernetes can tell that it isn't root.
USER 10001:10001
WORKDIR /home/farhand
EXPOSE 7470 7471 7480 7481 9470
ENTRYPOINT ["farhand"]
CMD ["--help"]
