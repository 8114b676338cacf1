# From a clone: docker build -f docs/examples/Dockerfile -t jspec .
# The cuda extra brings CUDA's libraries, so the host needs only its driver.
FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE /src/
COPY jspec /src/jspec
COPY convert /src/convert
COPY pallas_kernels /src/pallas_kernels
COPY sharding /src/sharding
RUN pip install --no-cache-dir "/src[cuda,parquet,serve]" s3fs gcsfs && useradd --create-home jspec
USER jspec
# In this form, SIGTERM reaches jspec and not a shell.
ENTRYPOINT ["jspec"]
