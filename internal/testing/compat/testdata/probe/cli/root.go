package cli

import "github.com/spf13/cobra"

// Root shows the probe every command and flag, the hidden ones too.
func Root() *cobra.Command { return newRoot(nil) }
