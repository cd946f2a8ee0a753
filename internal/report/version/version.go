// Package version names this build.
package version

// Version is set by `make build`, through the linker.
var Version = "devel"
