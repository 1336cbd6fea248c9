"""From users' files to token trees and packs."""
