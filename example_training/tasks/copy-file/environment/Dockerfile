FROM debian:bookworm-slim
WORKDIR /app
RUN echo a.txt > a.txt
