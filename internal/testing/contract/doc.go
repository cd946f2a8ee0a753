// Package contract has only tests: one suite that real verbs and the fake must both pass,
// so that what is shown over the fake holds on SoftRoCE too.
package contract
