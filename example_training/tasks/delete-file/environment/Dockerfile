FROM debian:bookworm-slim
WORKDIR /app
RUN echo old.txt > old.txt && echo new.txt > new.txt
