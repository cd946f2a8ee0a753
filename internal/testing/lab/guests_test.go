//go:build lab

package lab_test

import (
	"cmp"
	"os"
	"strings"
	"testing"

	"ipoibd/internal/testing/lab"
)

// TestInGuests runs every test with the build tag "guest" against real SoftRoCE, on each kernel.
// GUEST_PKGS and GUEST_RUN narrow it, as package patterns and -run do.
func TestInGuests(t *testing.T) {
	packages := lab.GuestPackages(t, strings.Fields(cmp.Or(os.Getenv("GUEST_PKGS"), "./..."))...)
	if len(packages) == 0 {
		t.Fatal("no package has guest tests")
	}
	for _, p := range packages {
		p.Build(t)
	}
	pattern := os.Getenv("GUEST_RUN")
	for _, kernel := range lab.Kernels {
		t.Run(string(kernel), func(t *testing.T) {
			lab.Shared(t) // one turn on the machine for all the packages
			total := 0
			for _, p := range packages {
				// Each finds the guest as after a boot, so without ib_cm.
				t.Run(strings.TrimPrefix(p.Path, "./"), func(t *testing.T) {
					passed := lab.Shared(t, lab.Options{Kernel: kernel, CPUs: 2}).Guests[0].RunTests(p, pattern)
					if total += passed; passed == 0 && pattern == "" {
						t.Error("no test passed")
					}
				})
			}
			if total == 0 {
				t.Error("no test passed")
			}
		})
	}
}
