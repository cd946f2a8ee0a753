// Command ipoibd carries IP over RDMA connections (RFC 4391, RFC 4755).
package main

import (
	"context"
	"os"

	"ipoibd/internal/cli"
	"ipoibd/internal/daemon"
)

func main() {
	os.Exit(cli.Main(context.Background(), os.Args[1:], os.Stdout, os.Stderr, daemon.Run))
}
