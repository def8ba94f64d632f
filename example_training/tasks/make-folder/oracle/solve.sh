#!/bin/bash
mkdir logs
