# One image for Dataflow's workers, for the Flex Template's launcher, and for a worker pool beside Flink.
# From the repository's root: docker build -f configs/dataflow/Dockerfile -t IMAGE .
ARG PYTHON_VERSION=3.11
ARG BEAM_VERSION=2.78.0

FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:latest AS launcher

FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION}
ARG BEAM_VERSION
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

WORKDIR /opt/tokcore
COPY pyproject.toml README.md constraints.txt ./
COPY tokcore tokcore
COPY pipelines pipelines
# The pins were solved for one Beam. With another, only those that decide a tokenizer's ids are kept.
RUN grep -qx "apache-beam==${BEAM_VERSION}" constraints.txt \
    || sed -i -E '/^(tokenizers|sentencepiece|fastokens|regex)==/!d' constraints.txt
RUN pip install --no-cache-dir -c constraints.txt ".[dataflow,fasttext,html,language,s3]" "apache-beam==${BEAM_VERSION}"

COPY configs/dataflow/launcher.py /template/launcher.py
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/launcher.py
WORKDIR /template

# The entry point stays Beam's /opt/apache/beam/boot. A template's launch names the launcher itself.
