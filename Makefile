# `make help` lists the targets.

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
PKGS ?= ./...
FUZZTIME ?= 10s
GOLANGCI_LINT_VERSION := v2.15.0

SETUP := internal/testing/lab/setup
TAGS := lab,guest
GOLANGCI_LINT = $(shell $(SETUP) cache)/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
# Only packages that have lab tests, so that the host tests do not run twice.
LAB_PKGS = $(shell go list -e -tags lab -f '{{.Dir}}' $(PKGS) | while read -r dir; do \
	grep -qsE '^//go:build.*\blab\b' "$$dir"/*_test.go && echo "'$$dir'"; done)
LAB_TIMEOUT := 40m

.PHONY: build demo test test-host test-lab soak lint vet bench bench-host fuzz setup headers clean help
.NOTPARALLEL:

build: headers ## Build bin/ipoibd
	go build -trimpath -buildvcs=false -ldflags '-X ipoibd/internal/report/version.Version=$(VERSION)' -o bin/ipoibd ./cmd/ipoibd

demo: ## Boot two nodes and show a ping, iperf3 and status
	@$(SETUP) kernel-6.12
	@go run ./internal/testing/cmd/demo

test: test-host test-lab ## Run every test

test-host: setup ## Run the tests that need no guest
	go test -race $(TESTFLAGS) $(PKGS)

test-lab: setup ## Run the tests that boot guests
	go test -tags lab -p 1 -count 1 -timeout $(LAB_TIMEOUT) $(TESTFLAGS) $(or $(LAB_PKGS),$(PKGS))

soak: export IPOIBD_SOAK := 1
soak: LAB_TIMEOUT := 6h
soak: test ## Run every test, with the full matrix and the long runs

lint: headers ## Run golangci-lint
	@test -x '$(GOLANGCI_LINT)' || { echo 'building golangci-lint $(GOLANGCI_LINT_VERSION)'; \
		GOBIN="$$(dirname '$(GOLANGCI_LINT)')" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION); }
	'$(GOLANGCI_LINT)' run --build-tags $(TAGS) $(PKGS)

vet: headers ## Run go vet
	go vet $(PKGS)
	go vet -tags lab $(PKGS)
	go vet -tags guest $(PKGS)

bench: headers ## Compare with Linux's ib_ipoib; BENCHFLAGS=-h lists the options
	@go run ./internal/testing/cmd/bench $(BENCHFLAGS)

bench-host: headers ## Compare the worker loop with a bare TUN relay, without guests; takes BENCHFLAGS
	@go run ./internal/testing/cmd/hostbench $(BENCHFLAGS)

fuzz: headers ## Run each fuzz target for FUZZTIME
	@set -e; for package in $$(go list $(PKGS)); do \
		targets=$$(go test -list '^Fuzz' $$package); \
		for target in $$(echo "$$targets" | grep '^Fuzz'); do \
			echo "$$package $$target"; \
			go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) $$package; \
		done; \
	done

setup: ## Install or fetch all that the tests need
	@$(SETUP) lab

headers:
	@$(SETUP) build

clean: ## Remove what was built
	rm -rf bin dist

help:
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 12

-include deploy/package.mk
