// Package examples_test checks the examples. Each is a module of its own, so that it can use only what
// any other program can, and so `go test ./...` does not reach it.
package examples_test

import (
	"os"
	"os/exec"
	"testing"

	// What the example imports, so that a change there makes go test run this again.
	_ "ipoibd/cm"
	_ "ipoibd/datapath"
	_ "ipoibd/metrics"
	_ "ipoibd/tun"
)

// goIn runs the go command in an example's module.
func goIn(t *testing.T, module string, args ...string) {
	t.Helper()
	if _, err := os.ReadDir(module); err != nil { // which also has go test watch the files
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Env = module, append(os.Environ(), "GOWORK=off")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("go %s in examples/%s: %v\n%s\nIf ipoibd's go.mod has changed, run `go mod tidy` there.", args[0], module, err, out)
	}
}

func buildEmbed(t *testing.T) (binary string) {
	t.Helper()
	binary = t.TempDir() + "/embed"
	goIn(t, "embed", "build", "-buildvcs=false", "-o", binary)
	return binary
}

func TestEmbedWithoutADevice(t *testing.T) {
	buildEmbed(t)
	goIn(t, "embed", "vet")
	goIn(t, "embed", "test")
}
